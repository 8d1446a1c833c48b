"""Task interaction modules (`Exchange` parts), which run between the neck and the heads."""
