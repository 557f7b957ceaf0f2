"""What `ec init` knows of a study while it writes the protocol."""
