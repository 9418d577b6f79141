# MEL's prompts, cut down so that a 1.7B model finishes its lesson in a hundred tokens.
analysis: |-
  Problem: {question}
  Wrong attempt: {wrong}
  Right attempt: {right}

  In two sentences, explain the mistake in the wrong attempt, and give a rule that avoids it. Do not state the answer.
replay: |-
  A lesson from earlier practice: {lesson}

  {question}
