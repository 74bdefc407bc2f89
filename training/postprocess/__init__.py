"""The steps between trained weights and served ones: whitening, joining and export."""
