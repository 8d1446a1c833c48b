"""Network parts and the `Network` class that composes them."""
