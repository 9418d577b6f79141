"""Episodes ask an engine for turns and the rewards for scores, and one runner drives them all."""
