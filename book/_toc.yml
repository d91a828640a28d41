format: jb-book
root: intro
parts:
  - chapters:
      - file: chapters/scorecard
  - caption: Guide
    chapters:
      - file: guide/trainer
      - file: guide/targets
      - file: guide/labels
      - file: guide/dense
      - file: guide/gpus
      - file: guide/two_stage
      - file: guide/support
      - file: guide/seeing
      - file: guide/estimators
      - file: guide/eeg
      - file: guide/reruns
  - caption: The paper, rerun
    chapters:
      - file: chapters/theory
      - file: chapters/two_moons
      - file: chapters/digits
      - file: chapters/office_home
      - file: chapters/office31
      - file: chapters/visda
      - file: chapters/eeg
      - file: chapters/multi_source
      - file: chapters/speed
  - caption: Beyond the paper
    chapters:
      - file: chapters/defaults
      - file: chapters/selection
      - file: chapters/labelling
      - file: chapters/segmentation
      - file: chapters/estimator_defaults
      - file: chapters/scale
  - caption: Reference
    chapters:
      - file: api
      - file: bibliography
