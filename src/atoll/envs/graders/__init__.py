"""The built-in graders of `kind = "answer"`: exact, choice, maths, code and reasoning-gym."""
