"""Cache files: their format, and building, merging, importing and exporting them."""
