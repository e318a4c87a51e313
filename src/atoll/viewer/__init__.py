"""The viewer is a web page that shows runs. `atoll view` serves it, and `atoll report --html` writes it as one file."""
