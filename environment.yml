# Installs mdsfs with no compiler and no root. From this folder:
#
#   conda env create -f environment.yml
#
# PyPI has pyfuse3 only as source, and conda-forge has it built. pip brings all the rest.
name: mdsfs
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.10
  - pyfuse3>=3.4.1
  - pip
  - pip:
      - .
