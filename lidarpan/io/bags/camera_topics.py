"""Finds the cameras among a recording's topics, by the naming conventions of ROS's image_pipeline."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from lidarpan.errors import FileError
from lidarpan.io.bags.image_messages import CAMERA_INFO_TYPE, COMPRESSED_IMAGE_TYPE, IMAGE_TYPE
from lidarpan.io.bags.messages import ENCODINGS
from lidarpan.io.bags.storage import Topic

_OTHER_IMAGE_PATTERN = re.compile(
    r"depth|disparity|(range|signal|reflec|nearir|intensity|ambient)_image", re.IGNORECASE
)
"""Image topics that are no photographs: those of depth cameras, and those that LiDAR drivers publish."""


@dataclass(frozen=True)
class CameraTopics:
    name: str
    images: Topic
    info: Topic | None
    """None if the recording has no CameraInfo for the images."""

    @property
    def is_rectified(self) -> bool:
        return _is_rectified(self.images)


def _split_topic_name(topic: Topic) -> tuple[str, str]:
    """Return the namespace and base name of `topic`, such as "/front" and "image_raw", without a transport suffix."""
    namespace, _, base_name = re.sub(r"(?<=.)/compressed$", "", topic.name).rpartition("/")
    return namespace, base_name


def _is_rectified(topic: Topic) -> bool:
    return re.search(r"(^|_)rect", _split_topic_name(topic)[1]) is not None


def _rank_topic(topic: Topic) -> tuple[object, ...]:
    """Return a sort key that prefers color, then rectified, then uncompressed images."""
    base_name = _split_topic_name(topic)[1]
    is_gray = "mono" in base_name or base_name == "image_rect"
    return is_gray, not _is_rectified(topic), topic.type != IMAGE_TYPE, len(topic.name), topic.name


def _build_camera_topics(name: str | None, images: Topic, topics: Collection[Topic]) -> CameraTopics:
    namespace, base_name = _split_topic_name(images)
    info_by_name = {topic.name: topic for topic in topics if topic.type == CAMERA_INFO_TYPE}
    info = info_by_name.get(f"{namespace}/{base_name}/camera_info") or info_by_name.get(f"{namespace}/camera_info")
    return CameraTopics(name or namespace.lstrip("/") or base_name, images, info)


def find_camera_topics(
    topics: Collection[Topic], sources: Sequence[tuple[str | None, str]], path: Path
) -> list[CameraTopics]:
    """Return the cameras among the `topics` of the recording `path`.

    `sources` are the camera names, or None for the namespace, and image topics to use. If it is empty, each namespace
    with images is one camera.
    """
    topics = [topic for topic in topics if topic.encoding in ENCODINGS]
    image_topics = {topic.name: topic for topic in topics if topic.type in (IMAGE_TYPE, COMPRESSED_IMAGE_TYPE)}
    cameras = []
    for name, topic_name in sources:
        if (images := image_topics.get("/" + topic_name.lstrip("/"))) is None:
            raise FileError(
                f"{topic_name} has no images. The image topics, for `camera_sources`, are: "
                f"{', '.join(sorted(image_topics)) or 'none'}.",
                path=path,
            )
        cameras.append(_build_camera_topics(name, images, topics))
    if sources:
        return cameras
    camera_by_name: dict[str, CameraTopics] = {}
    for images in sorted(image_topics.values(), key=_rank_topic):
        if not _OTHER_IMAGE_PATTERN.search(images.name):
            camera = _build_camera_topics(None, images, topics)
            camera_by_name.setdefault(camera.name, camera)
    return [camera_by_name[name] for name in sorted(camera_by_name)]
