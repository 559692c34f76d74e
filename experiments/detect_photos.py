"""Does detection work on a pretrained ResNet-18? --data holds train/ and val/, with a subfolder per class."""

import effpath
from experiments import photos
from experiments.attacks import ATTACKS, correct, fgsm, pgd, successful
from experiments.protocol import CLEAN, DETECTORS, Contest, Trial, parser
from experiments.results import Results
from experiments.roc import detection

PHOTO_ATTACKS = {"FGSM 2/255": fgsm(2 / 255), "PGD 2/255": pgd(2 / 255, 10), "DeepFool": ATTACKS["DeepFool"]}


def main(arguments: list[str] | None = None) -> None:
    options = parser(__doc__, data=None).parse_args(arguments)
    size, stride, effort = (64, 8, 0.3) if options.quick else (224, 1, 1.0)
    train_images, train_labels, names = photos.load(options.data / "train", size, stride)
    images, labels, _ = photos.load(options.data / "val", size, stride)
    model = photos.resnet18(names)

    clean = correct(model, images, labels)
    attacked = {name: successful(model, clean, a, effort=effort) for name, a in PHOTO_ATTACKS.items()}
    trial = Trial(model, train_images, train_labels, {CLEAN: clean} | attacked)
    results = Results(options.out, "photos")
    results.table("Images", {"Count": {name: len(examples) for name, examples in trial.sets.items()}})

    # Nothing is tuned on these photos: θ is the paper's, and the detectors are those of Fashion-MNIST.
    detectors = DETECTORS | {"Default, weights": {"unit": "weight"}}
    contest = Contest(trial, trial.profile(effpath.Cumulative(0.5)), detectors)
    groups = {name: [name] for name in trial.attacks} | {"Mean": trial.attacks}
    found = {}
    for method in contest.methods:
        scores = contest.scores(method, fit_on=trial.attacks)
        found[method] = {g: detection(scores[CLEAN], [scores[name] for name in groups[g]]) for g in groups}
    results.detections("resnet18", "ResNet-18", found)


if __name__ == "__main__":
    main()
