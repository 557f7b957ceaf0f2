"""The blocks, each a package of its own, and the interface through which all other code meets them."""
