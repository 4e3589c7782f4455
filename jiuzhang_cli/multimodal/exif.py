"""JPEG and WebP files keep a picture's settings in EXIF's UserComment, where the AUTOMATIC1111 web UI keeps them."""

from PIL import ExifTags, Image

# A comment starts with the name of its encoding, in eight bytes.
UNICODE = b"UNICODE\0"
ASCII = b"ASCII\0\0\0"


def with_comment(text: str) -> bytes:
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment] = UNICODE + text.encode("utf-16-be")
    return exif.tobytes()


def comment_of(picture: Image.Image) -> str | None:
    comment = picture.getexif().get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.UserComment)
    if not isinstance(comment, bytes) or not comment.startswith((UNICODE, ASCII)):
        return None
    return comment[len(UNICODE) :].decode("utf-16-be" if comment.startswith(UNICODE) else "ascii", "replace")
