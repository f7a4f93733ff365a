"""The comparison of steering methods: its measurements, its cache, its result files and its report."""
