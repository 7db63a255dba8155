# Feature selection under the usual published protocol: five optimisers, equal budgets, 20 hold-outs, ten data sets.
# Requires NiaPy: pip install 'nnfuse[optimisers]'
dataset: [glass, zoo, wine, wdbc, sonar, ionosphere, pima, vehicle, vote, wisconsin]
k: 5
cv: {holdout: 0.2, repeats: 20, seed: 0}
classifier:
  - knn  # baseline with all features
  - name: knn-pso
    feature_weights: binary
    size_penalty: 0.01
    evaluations: 1000
    optimiser:
      - pso
      - niapy.algorithms.basic.DifferentialEvolution
      - niapy.algorithms.basic.GeneticAlgorithm
      - niapy.algorithms.basic.GreyWolfOptimizer
      - niapy.algorithms.basic.HarrisHawksOptimization
