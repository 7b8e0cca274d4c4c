// Draws the report's figures, and implements its export buttons and sample gallery.
const { figures, gallery, exports: summaries } = JSON.parse(document.getElementById("data").textContent);

// MLflow displays the report in a sandboxed iframe that blocks downloads.
const isInIframe = window.self !== window.top;

// Switches between the two sets of w labels in `trace.meta`. A curve that is visible alone has every label.
function updateWeightLabels(chart) {
  const labelTraces = chart.data.filter((trace) => trace.meta?.alone);
  if (labelTraces.length === 0) return;
  const visibleCount = labelTraces.filter((trace) => trace.visible !== "legendonly").length;
  const labelSet = visibleCount === 1 ? "alone" : "together";

  for (const trace of labelTraces) Object.assign(trace, trace.meta[labelSet]);
  Plotly.redraw(chart);
}

// Returns the height in pixels of the legend below the plot. In a narrow chart, each entry takes a row.
function estimateLegendHeight(traces, chartWidth) {
  const entries = traces.filter((trace) => trace.name && trace.showlegend !== false);
  const linesPerEntry = Math.max(1, ...entries.map((trace) => trace.name.split("<br>").length));
  const entryWidth = linesPerEntry > 1 ? 260 : 210;
  const columnCount = Math.max(1, Math.floor(chartWidth / entryWidth));
  const rowCount = Math.ceil(entries.length / columnCount);
  return rowCount * (4 + 16 * linesPerEntry);
}

function drawFigure(id, { data, layout }) {
  const chart = document.getElementById(id);
  const legendHeight = estimateLegendHeight(data, chart.clientWidth);
  layout.legend.maxheight = legendHeight + 60; // Plotly's default limit would make the legend scroll.
  chart.style.height = `${layout.height + legendHeight}px`;
  delete layout.height;
  // Plotly would turn a swipe into a zoom. Without touch events, the browser scrolls the page on a swipe, and sends
  // Plotly one set of mouse events for a tap.
  chart.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });

  const config = {
    responsive: true,
    displaylogo: false,
    showSendToCloud: false,
    toImageButtonOptions: { format: "svg", filename: id },
  };
  if (isInIframe) config.modeBarButtonsToRemove = ["toImage"];
  Plotly.newPlot(chart, data, layout, config).then(() => chart.on("plotly_restyle", () => updateWeightLabels(chart)));
}

// Downloads the summary `fileName`, or displays its text where downloads are blocked.
function exportSummary(fileName) {
  if (isInIframe) {
    const output = document.getElementById("export");
    output.textContent = summaries[fileName];
    output.hidden = false;
    return;
  }

  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([summaries[fileName]], { type: "text/plain" }));
  link.download = fileName;
  link.click();
}

function findNearestFrame(frames, w) {
  return frames.reduce((nearest, frame) => (Math.abs(frame.w - w) < Math.abs(nearest.w - w) ? frame : nearest));
}

// Connects the w slider and the variant menus to the sample panes. gallery.py documents the fields of a frame.
function initializeGallery() {
  const slider = document.getElementById("weight");
  const getMenu = (pane) => document.getElementById(`setting-${pane}`);
  const getFrames = (pane) => gallery[getMenu(pane).selectedIndex].frames;
  const panes = ["a", "b"].filter(getMenu);
  // Only the slider changes this, so it persists when the user selects a variant that lacks this w.
  let requestedW = gallery[0].frames.find((frame) => frame.best).w;

  // Returns the frames of the first pane at the values of w that all panes have, or all its frames if there are none.
  function getSliderFrames() {
    const isInAllPanes = ({ w }) => panes.every((pane) => getFrames(pane).some((frame) => frame.w === w));
    const sharedFrames = getFrames("a").filter(isInAllPanes);
    return sharedFrames.length ? sharedFrames : getFrames("a");
  }

  function updatePanes() {
    const sliderFrames = getSliderFrames();
    const { w } = findNearestFrame(sliderFrames, requestedW);
    slider.max = sliderFrames.length - 1;
    slider.value = sliderFrames.findIndex((frame) => frame.w === w);
    slider.setAttribute("aria-valuetext", w);
    document.getElementById("weight-shown").textContent = `w=${w}`;

    for (const pane of panes) {
      const frame = findNearestFrame(getFrames(pane), w);
      document.getElementById(`generated-${pane}`).src = frame.picture;
      document.getElementById(`caption-${pane}`).textContent = frame.caption;
    }
  }

  slider.oninput = () => {
    requestedW = getSliderFrames()[slider.value].w;
    updatePanes();
  };
  for (const [index, pane] of panes.entries()) {
    getMenu(pane).selectedIndex = index;
    getMenu(pane).onchange = updatePanes;
  }
  updatePanes();
}

for (const [id, figure] of Object.entries(figures)) drawFigure(id, figure);

for (const button of document.querySelectorAll("[data-svg]")) {
  const id = button.dataset.svg;
  button.hidden = isInIframe;
  button.onclick = () => Plotly.downloadImage(id, { format: "svg", filename: id, width: null, height: null });
}

for (const button of document.querySelectorAll("[data-file]")) {
  button.onclick = () => exportSummary(button.dataset.file);
}

if (gallery) initializeGallery();
