"""The commands' work that spans the blocks."""
