"""Reading photos and rasters as 8-bit pixels, and placing them on the map."""
