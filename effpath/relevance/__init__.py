"""Relevance paths: the neurons of largest effect under a backward rule, and the synapses between them."""
