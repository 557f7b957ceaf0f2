"""What `ec show` prints and writes."""
