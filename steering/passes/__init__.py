"""The fast ways through a model: packing, batching, the packed and general paths, and the decoder."""
