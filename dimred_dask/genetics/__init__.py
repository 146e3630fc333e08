"""Genotype-specific methods: loci, allele matching, LD pruning and projection corrections."""
