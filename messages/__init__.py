"""The immutable structs that the actors, the providers and the application exchange."""
