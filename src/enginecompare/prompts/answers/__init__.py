"""Finding and comparing maths answers, for selecting tasks and for judging replies."""
