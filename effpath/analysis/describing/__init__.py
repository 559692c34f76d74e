"""What units respond to, and which tokens they promote."""
