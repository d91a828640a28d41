title: Diffusion-OT for Lightning
author: the diffot_lightning developers
copyright: "2027"
only_build_toc_files: true

# _ext/run_notebooks.py runs them through papermill instead, so that they take parameters.
execute:
  execute_notebooks: "off"

bibtex_bibfiles: [references.bib]

parse:
  myst_enable_extensions: [amsmath, colon_fence, deflist, dollarmath]

sphinx:
  local_extensions:
    run_notebooks: _ext
  extra_extensions:
    - sphinx.ext.autodoc
    - sphinx.ext.napoleon
    - sphinx-mathjax-offline
  recursive_update: true
  config:
    autodoc_member_order: bysource
    autodoc_typehints: none
    autodoc_inherit_docstrings: false
    add_module_names: false
    bibtex_reference_style: author_year
    default_role: literal
    myst_heading_anchors: 3
    napoleon_custom_sections: [[Attributes, params_style]]
    napoleon_use_param: false
    nb_output_stderr: remove
    nb_render_markdown_format: myst
    toc_object_entries_show_parents: hide
    html_theme_options:
      navbar_persistent: []
      use_download_button: false
