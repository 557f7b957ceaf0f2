"""Programs that the checkers start in other processes. They import nothing from ec."""
