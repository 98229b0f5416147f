"""Icons, the style sheet and the starter catalogue; read them with importlib.resources."""
