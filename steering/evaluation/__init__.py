"""Measuring style vectors: probes, geometry, judges and sweeps of strength. Nothing here knows of a run folder."""

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
