"""Building blocks that know no job."""
