"""What a `with` block takes from the server, keeps alive and gives back."""
