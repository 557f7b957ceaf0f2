"""The means to check a stranger's folder, which `ec verify` and the blocks share."""
