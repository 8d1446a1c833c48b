"""Task heads, which compute losses and predictions from features."""
