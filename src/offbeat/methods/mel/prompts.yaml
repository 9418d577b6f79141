analysis: |-
  Below are a problem and two attempts at it. One attempt is wrong and the other is right.

  Problem:
  {question}

  Wrong attempt:
  {wrong}

  Right attempt:
  {right}

  Compare them, and write four short parts.
  1. Turning point: the step where the wrong attempt left the right path, and the faulty habit behind it.
  2. Safeguard: what kept the right attempt safe at that step.
  3. Reflection: in the first person, what I will do differently.
  4. Rules: one or more rules of the form "If <condition> then <action>". They must help on other problems, so use none of this problem's numbers, and do not state its answer.
replay: |-
  Here is a lesson from earlier practice:
  {lesson}

  Use it where it helps, and solve this problem.
  {question}
