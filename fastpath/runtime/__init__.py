"""Running a compiled program: a table of launches, one arena, and a team of threads."""
