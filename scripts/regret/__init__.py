"""How much Bsadam's automatic bounds lose against the best on a grid."""
