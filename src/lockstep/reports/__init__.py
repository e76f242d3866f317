"""The page that `ls.report` writes. No Ray and no torch."""
