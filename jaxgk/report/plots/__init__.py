"""Drawing reports with matplotlib. Colours of text and lines follow its style, so dark ones work."""

try:
    import matplotlib  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("jaxgk's plots need matplotlib: pip install matplotlib") from error

# Legible on white and on black, and apart for the colour-blind.
BLUE, ORANGE, GREEN, PINK, SKY, GREY = "#1f77d0", "#e68a00", "#009e73", "#cc79a7", "#56b4e9", "#909090"
MIB = 2**20
