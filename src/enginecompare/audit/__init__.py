"""How far the records support each claim."""
