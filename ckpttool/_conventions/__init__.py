"""Tables of the names that torch and the field's libraries give to things."""
