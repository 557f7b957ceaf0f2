"""What differs between two checkpoints or two arms, and the paths on which each difference can act."""
