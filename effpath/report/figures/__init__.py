"""The report's plots. The page and ``report_figures`` show the same ones."""
