// A run's recipe, and the keys in which several recipes differ.

function recipeCard({ recipe }) {
  const tableOf = (key) => key.match(/^envs\.\d+(?=\.)|^[^.]+(?=\.)/)?.[0] ?? "";
  const tables = Map.groupBy(Object.keys(recipe), tableOf);
  const row = (name, key) => h("div", h("dt", name ? key.slice(name.length + 1) : key), h("dd", recipe[key]));
  return (
    tables.size > 0 &&
    card(
      "Recipe",
      note("The settings with which the run was last started, including those left at their defaults."),
      h(
        ".recipe",
        [...tables].map(([name, keys]) =>
          h(
            "section",
            h("h3", name || "general"),
            h(
              "dl",
              keys.map((key) => row(name, key)),
            ),
          ),
        ),
      ),
    )
  );
}

function differencesCard(runs) {
  const valueOf = ({ recipe }, key) => (Object.hasOwn(recipe, key) ? recipe[key] : null);
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.recipe)))]
    .filter((key) => new Set(runs.map((run) => valueOf(run, key))).size > 1)
    .sort();
  const cell = (value) => (value == null ? h("small", "not set") : h("code", value));
  return h(
    "section.card.differences",
    h("h2", "How the recipes differ"),
    keys.length
      ? table(
          ["Key", ...runs.map((run, n) => [swatch(hue(n)), run.name])],
          keys.map((key) => [h("code", key), ...runs.map((run) => cell(valueOf(run, key)))]),
        )
      : note("These runs have the same recipe."),
  );
}
