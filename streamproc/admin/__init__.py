"""Commands that inspect, export and reshard the stored state of a stream."""
