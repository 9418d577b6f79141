// Searches and filters the answers on the page. It reads their text, and writes none of it back.
const form = document.getElementById("filters");
const answers = [...document.querySelectorAll(".answer")];
const boxes = [...document.querySelectorAll("#answers .item, #answers .step")];
const openAtFirst = new Set(boxes.filter(box => box.open));
const textOf = (root, parts) => [...root.querySelectorAll(parts)].map(part => part.textContent).join("\n").toLowerCase();
const texts = new Map(answers.map(answer =>
  [answer, `${textOf(answer.closest(".item"), ".asked pre")}\n${textOf(answer, "pre:not(.tokens), .warning")}`]));

for (const name of ["stop", "step"]) {
  const values = [...new Set(answers.map(answer => answer.dataset[name]))];
  values.sort(new Intl.Collator("en", { numeric: true }).compare);
  form.elements[name].append(...values.map(value => new Option(value.replaceAll("_", " "), value)));
}

function filter() {
  const asked = Object.fromEntries(new FormData(form));
  const isFiltered = Object.values(asked).some(Boolean);
  for (const answer of answers) {
    const reward = parseFloat(answer.dataset.reward);  // NaN, which is in no range, if it has none
    answer.hidden = !(
      ["verdict", "stop", "step"].every(name => !asked[name] || asked[name] === answer.dataset[name])
      && (!asked.least || reward >= Number(asked.least)) && (!asked.most || reward <= Number(asked.most))
      && texts.get(answer).includes(asked.search.toLowerCase()));
  }
  const found = answers.filter(answer => !answer.hidden).length;
  for (const box of boxes) {
    box.hidden = !box.querySelector(".answer:not([hidden])");
    box.open = isFiltered ? box.matches(".step") || found <= 30 : openAtFirst.has(box);
  }
  form.elements.found.value = `${found} of the ${answers.length} answers on this page`;
}

form.addEventListener("input", filter);
form.addEventListener("submit", event => event.preventDefault());
// A running run's page reloads itself, which would take away what its reader has found.
for (const event of ["input", "click"]) document.getElementById("answers").addEventListener(event, () => window.stop());
filter();
