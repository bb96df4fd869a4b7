"""The operations that run the user's models, and so need torch."""
