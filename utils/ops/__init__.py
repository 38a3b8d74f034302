"""Operations on boxes and scales that depend only on NumPy and utils.structures."""
