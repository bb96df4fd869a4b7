"""Reading storages whose every read is a request: few requests, large, and several at once."""
