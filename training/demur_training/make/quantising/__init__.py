"""`--int8`: making a network's trunk compute in 8-bit integers."""
