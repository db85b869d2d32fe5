"""Mixed precision. Unlike every other pass this changes the results, so it runs on request only, and last."""
