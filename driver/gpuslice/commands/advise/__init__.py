"""Advises on sizes. `gathering` reads the facts, `judging` makes the rows, and `applying` resizes."""
