class Game:
    def reset(self, seed):
        self.turns = 0
        return "go", {}

    def step(self, action):
        self.turns += 1
        return "again", float(action < "h"), self.turns == 2, False, {}
