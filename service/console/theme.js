// Light or dark: as the system has it, unless the user has chosen.

const KEY = "warmgraph.theme";
const THEMES = ["auto", "light", "dark"];

export function themeSwitch(button) {
  let index = Math.max(THEMES.indexOf(localStorage.getItem(KEY)), 0);
  const show = () => {
    document.documentElement.dataset.theme = THEMES[index];
    button.textContent = `Theme: ${THEMES[index]}`;
  };
  button.addEventListener("click", () => {
    index = (index + 1) % THEMES.length;
    localStorage.setItem(KEY, THEMES[index]);
    show();
  });
  show();
}
