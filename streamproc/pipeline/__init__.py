"""The path of an event: consumers, decoders, events, modes, persistence, queries and sinks."""
