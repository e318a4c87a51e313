"""The shared vocabulary: records, errors and protocols. Imports nothing else of atoll."""
